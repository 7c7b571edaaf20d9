"""Image decoding and preprocessing. Training, `predict` and `explain` all read images through `loader`.

`image_files` loads a file with Pillow, `metadata` repairs files that Pillow rejects, and `high_bit_depth` decodes the
pixel formats that Pillow lacks. `decode` returns the stored values, `intensity` selects the values that map to black
and white, and `preprocess` and `resizing` produce the uint8 array that a model takes.
"""
