"""Works out what a bash script would start, without running any of it."""
