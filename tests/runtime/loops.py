"""Training loops as people write them. Each is given `prepare`, and returns what it computed."""

import copy
import functools
import itertools

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, TensorDataset

import oarlock.distributed as dist

STRATEGIES = {
    "default": {},
    "zero1": {"sharding": {"enable": True, "stage": 1}},
    "zero3": {"sharding": {"enable": True, "stage": 3}},
    "searched": {"auto_mode": "full", "use_cache": False, "search_seconds": 2},
    "eager": {"full_graph": False, "sharding": {"enable": True, "stage": 3}},
    "pipeline": {"pipeline": {"enable": True, "accumulate_steps": 2}},
}
VOCABULARY = 23


def unchanged(*objects):
    return objects[0] if len(objects) == 1 else objects


def values_of(found):
    if isinstance(found, nn.Module):
        return values_of([*found.state_dict().values()])
    if isinstance(found, list | tuple):
        return [*map(values_of, found)]
    return dist.unshard_dtensor(found.detach()).cpu() if isinstance(found, torch.Tensor) else found


def compare(loop, strategy, **options):
    """Run the loop in this process alone, and then prepared. Return what the second returned."""
    strategy = dist.Strategy(STRATEGIES[strategy] if isinstance(strategy, str) else strategy)
    torch.manual_seed(0)
    expected = values_of(loop(unchanged, **options))
    torch.manual_seed(0)
    found = loop(functools.partial(dist.prepare, strategy=strategy), **options)
    torch.testing.assert_close(values_of(found), expected, rtol=2e-4, atol=2e-5)
    return found


def check(loop, strategy, **options):
    """Compare them, and return nothing that would have to be sent to the test's process."""
    compare(loop, strategy, **options)


def is_captured(model):
    return not dist.plan_of(model).origin.startswith("eager")


def language_model(**settings):
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 6}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, **sizes, **heads, **settings)
    return hf.LlamaForCausalLM(config)


def mlp(*sizes, norm=False):
    layers = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after), *[nn.BatchNorm1d(after)] * norm, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def sgd(*models):
    parameters = [x for each in models for x in each.parameters() if x.requires_grad]
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)  # A tiny eps would magnify rounding.


def padded(texts):
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def texts(count=33):
    rows = [torch.randint(1, VOCABULARY, (int(each),)) for each in torch.randint(3, 12, (count,))]
    return DataLoader(rows, batch_size=7, collate_fn=padded)


def samples(*shapes, count=33):
    return DataLoader(TensorDataset(*(torch.randn(count, *x) for x in shapes)), batch_size=7)


def token_log_probabilities(model, ids):
    logits = model(input_ids=ids).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def fine_tuning(prepare):
    model = language_model()
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer, loader = prepare(model, optimizer, texts())
    seen = []
    for number, batch in enumerate(loader):
        loss = model(**batch).loss / 2
        loss.backward()
        seen.append(loss.item())
        if number % 2:
            seen += [clip_grad_norm_(model.parameters(), 0.5), model.lm_head.weight.grad.clone()]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model, seen


def classification(prepare):
    model = mlp(5, 12, 4, norm=True)
    data = TensorDataset(torch.randn(33, 5), torch.randint(4, (33,)))
    loader, optimizer, model = prepare(
        DataLoader(data, batch_size=7, shuffle=True), sgd(model), model
    )
    seen = []
    for inputs, labels in loader:
        logits = model(inputs)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += [float(f"{loss:.3f}"), logits.argmax(-1).eq(labels).sum(), logits.tolist()]
    held_out = prepare(samples([5]))
    with torch.inference_mode():
        model.eval()
        seen += [F.softmax(model(x)[:, :2], dim=-1).cpu().numpy() for (x,) in held_out]
    return model.train(), seen, torch.rand(())


def preference_tuning(prepare):
    policy = language_model()
    reference = copy.deepcopy(policy).requires_grad_(False)
    pairs = TensorDataset(*torch.randint(1, VOCABULARY, (2, 19, 6)))
    policy, reference, optimizer, loader = prepare(
        policy, reference, adamw(policy.parameters()), DataLoader(pairs, batch_size=7)
    )
    seen = []
    for pair in loader:
        chosen, rejected = (
            (token_log_probabilities(policy, x) - token_log_probabilities(reference, x)).sum(-1)
            for x in pair
        )
        loss = -F.logsigmoid(0.5 * (chosen - rejected)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [loss, chosen]
    return policy, reference, seen


def distillation(prepare):
    """It matches a hidden layer too, which hooks catch, through a projection of its own."""
    student, teacher, projection, hidden = mlp(5, 6, 4), mlp(5, 12, 4), nn.Linear(6, 12), {}
    for name, model in {"student": student, "teacher": teacher}.items():
        model[1].register_forward_hook(lambda *x, name=name: hidden.update({name: x[2]}))
    student, teacher, optimizer, loader = prepare(
        student, teacher, sgd(student, projection), samples([5])
    )
    for (inputs,) in loader:
        with torch.no_grad():
            wanted = teacher(inputs).softmax(-1)
        loss = F.kl_div(student(inputs).log_softmax(-1), wanted, reduction="batchmean")
        (loss + F.mse_loss(projection(hidden["student"]), hidden["teacher"])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return student, projection, loss


def adversarial_training(prepare, penalty=False):
    generator, critic = mlp(3, 12, 5, norm=True), mlp(5, 9, 1, norm=not penalty)
    generator, for_generator, critic, for_critic, loader = prepare(
        generator, sgd(generator), critic, sgd(critic), samples([5], [3], count=35)
    )
    for real, noise in loader:
        fake = generator(noise)
        loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
        if penalty:
            between = torch.lerp(real, fake.detach(), 0.3).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            loss = loss + (slope.norm(dim=1) - 1).square().mean()
        for_critic.zero_grad()
        loss.backward()
        for_critic.step()
        for_generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_generator.step()
    return generator, critic, loss


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.norm = nn.Embedding(10, 6), nn.GroupNorm(2, 6)
        self.down, self.up = nn.Conv2d(2, 6, 3, padding=1), nn.Conv2d(6, 2, 3, padding=1)

    def forward(self, images, steps):
        return self.up(F.silu(self.norm(self.down(images) + self.time(steps)[..., None, None])))


def diffusion(prepare):
    model, kept = Denoiser(), torch.linspace(0.9, 0.1, 10)
    ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=ema)
    model, optimizer, loader = prepare(model, adamw(model.parameters()), samples([2, 4, 4]))
    for (images,) in loader:
        noise, steps = torch.randn_like(images), torch.randint(10, (len(images),))
        share = kept[steps].view(-1, 1, 1, 1)
        loss = F.mse_loss(model(share.sqrt() * images + (1 - share).sqrt() * noise, steps), noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
    return model, average, average(images, steps)


def sampling_then_training(prepare):
    model = language_model(eos_token_id=None)
    prompts = DataLoader(torch.randint(1, VOCABULARY, (5, 3)), batch_size=2)
    model, optimizer, prompts = prepare(model, adamw(model.parameters()), prompts)
    seen = []
    for prompt in prompts:
        ids = model.generate(prompt.repeat_interleave(4, 0), do_sample=True, max_new_tokens=3)
        rewards = torch.tensor([float(sum(x[3:]) % 5) for x in ids.tolist()]).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        new = token_log_probabilities(model, ids)[:, 2:]
        (-(torch.exp(new - new.detach()) * advantages).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(ids)
    return model, seen
