"""`hiar bench`: timings and counts on seeded weights."""
