"""A model that takes pictures beside its text, as a vision tower and a decoder. Start at `subject.py`."""
