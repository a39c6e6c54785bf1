"""Where rows come from. Each source says what it holds now, and later opens it."""
