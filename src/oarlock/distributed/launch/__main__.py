from oarlock.distributed.launch import launch

launch()
