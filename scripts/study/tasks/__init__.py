"""The data, model and metric of each task of the accuracy study."""
