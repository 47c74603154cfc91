"""Pipelines and models of the diffusers library."""
