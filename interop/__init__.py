"""Our guidance in the pipelines of diffusers. Only `guider.py` imports diffusers when it is imported."""
