"""Training and scoring procedures that the entry scripts and their sections share."""
