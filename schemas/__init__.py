"""Types that every other folder shares: config, stream messages and errors."""
