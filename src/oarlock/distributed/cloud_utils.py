"""These functions read a job's hosts and ranks from the variables of Paddle's cloud."""

from oarlock.launch.cloud import get_cloud_cluster, get_cluster_and_pod

__all__ = ["get_cloud_cluster", "get_cluster_and_pod"]
