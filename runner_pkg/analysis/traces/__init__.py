"""Read profiler traces and say where their time went. Nothing here imports torch."""
