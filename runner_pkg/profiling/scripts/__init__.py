"""The diagnosis of a training script that is not ours."""
