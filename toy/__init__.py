"""The toy data set: one coloured shape in one corner, with its own source, encoders and metric."""
