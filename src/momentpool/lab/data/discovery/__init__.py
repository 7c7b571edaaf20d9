"""Discovers the samples, classes, splits and groups of a custom dataset.

The entry point is `detect_format.discover_samples`, which returns a `samples.SampleIndex`.

- Input: `file_tree` gives a directory and a .zip archive one interface.
- Directory layouts: `class_directories`, with `split_directories`, `image_paths` and `masks`.
- NumPy archives: `arrays`.
- Table parsing: `table_formats` selects `csv_reader`, `json_lines`, `workbooks` or `parquet`, which return a
  `table.Table`. They use `text_encoding`, `headers` and `cell_values`.
- Table rows: `table_samples` converts rows to samples. `columns` and `label_column` assign roles to the columns,
  `joins` and `class_tables` resolve ids, and `path_resolver` resolves paths, with `file_index` and `urls`.
- Several tables: `label_tables` selects those that hold the labels, `split_labels` adds the splits that other tables
  label, and `auxiliary_tables` adds split or group assignments.
- Postprocessing: `labels` merges spelling variants, `multilabel` detects lists of labels, and `final_splits` reduces
  the splits to train and test.
- Shared heuristics: `name_patterns` classifies names, and `split_values` classifies columns of values.
"""
