"""Remote calls between named workers, which prove that they know the job's secret."""
