"""Named workers call functions on each other, once they have proved the job's secret."""
