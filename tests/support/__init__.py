"""Helpers, oracles and mocks that the tests share."""
