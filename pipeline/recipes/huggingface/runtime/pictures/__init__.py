"""A model that takes pictures beside its text, such as LLaVA: its vision tower, and then its decoder."""
