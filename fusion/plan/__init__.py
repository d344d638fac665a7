"""Deciding what is fused, and running the stages in order. Both front ends come through here."""
