"""The record of where every second of a run goes."""
