"""`houghnet predict` and `houghnet label`: files, folders and clips to results on disk."""
