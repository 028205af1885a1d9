"""Pinning a tokenizer, and the engines that turn text into its ids."""
