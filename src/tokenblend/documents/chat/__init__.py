"""Conversations: their layouts, their chat template, and which of their tokens are trained on."""
