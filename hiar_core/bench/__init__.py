"""`hiar bench`: timings on seeded weights."""
