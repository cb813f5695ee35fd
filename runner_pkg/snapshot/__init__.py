"""The state inside users' objects: finding it, keeping it, and putting it back."""
