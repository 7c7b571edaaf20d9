"""Datasets. The entry point is `loading.load_dataset`.

Built-in datasets are registered in `builtin`, fetched by `download`, and parsed by `idx` and `cifar`.

`custom` loads a user's dataset in four steps:

1. `discovery` finds the images, with their classes, splits and groups.
2. `images` decodes them and converts them to uint8 arrays of one shape.
3. `splits` finds duplicates, and makes the test split and the cross-validation folds.
4. `diagnostics` and `summary` describe the result to the user.
"""
