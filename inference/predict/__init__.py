"""`houghnet predict`: files, folders and clips to results on disk."""
