"""From a source of captioned images to shards. The encoders are handed in."""
