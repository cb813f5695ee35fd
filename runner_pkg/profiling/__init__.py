"""The one owner of a torch or NPU profiler, and what is made of its output."""
