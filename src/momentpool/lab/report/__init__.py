"""Statistics on an experiment's results, and their presentation in the terminal and in report.html."""
