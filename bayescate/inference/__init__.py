"""Statistical computations that need no result type: resampling, smoothing and tests."""
