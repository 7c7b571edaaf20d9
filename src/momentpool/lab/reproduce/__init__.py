"""`momentpool reproduce`: `experiments` defines the runs, `runner` trains them, and `markdown_page` summarizes them."""
