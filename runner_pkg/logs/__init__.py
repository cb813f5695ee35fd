"""What a run writes down: its log, its scalars, its folder and its sinks."""
