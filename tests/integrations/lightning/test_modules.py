import lightning as L
import torchmetrics
from lit_models import Gan, Network, Tagger, TaggerOfParts
from torch import nn

from oarlock.integrations.lightning.modules import called_modules


def test_a_module_that_its_step_calls_is_prepared_whole():
    for module in (Tagger(), Network()):
        assert called_modules(module) == [module]


def test_otherwise_its_parts_are():
    class Direct(Tagger):
        def training_step(self, batch):
            return [self.forward(each) for each in batch]

    gan, tagger, direct = Gan(), TaggerOfParts(), Direct()
    assert called_modules(gan) == [gan.generator, gan.critic]
    assert called_modules(tagger) == [tagger.model]  # its other parts share a weight
    assert called_modules(direct) == [direct.model]


def test_containers_are_opened_and_aliases_metrics_and_losses_left_out():
    module = L.LightningModule()
    module.heads = nn.ModuleDict({"a": Network(), "b": Network()})
    module.first, module.loss = module.heads["a"][0], nn.MSELoss()
    module.metric = torchmetrics.SumMetric()
    module.metric.network = Network()
    assert called_modules(module) == [*module.heads.values()]
