from oarlock.cli.run import launch

launch()
