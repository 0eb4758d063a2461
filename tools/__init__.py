"""The commands besides train and sample."""
