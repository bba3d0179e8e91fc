"""`random_models` builds its models and losses from these templates, one to a line.

`<a|b>` is a choice, and `{name}` a blank, which `random_models._Blanks` explains. What precedes
`::` goes into `__init__`, `;` ends a statement, and an indented line continues the one before.
"""

LAYERS = """
{own} = nn.Linear({n}, {k}, bias=<True|False>) :: {v} = {own}({x})<|.tanh()>
{own} = nn.Linear({n}, {n}) :: {v} = {x} + {own}({own}({x}).sin())
{own} = nn.Linear({n}, 3 * {k}) :: q, k, v = {own}({x}).chunk(3, -1); {v} = q * k.sigmoid() + v
{own} = nn.Sequential(nn.Linear({n}, {k}), nn.<GELU()|SiLU(inplace=True)>, nn.Linear({k}, {n})) ::
    {v} = {own}({x})
{own} = nn.Linear({n}, {k}) :: {v} = checkpoint(lambda x: {own}(x).sin(), {x}, use_reentrant=False)
{own} = nn.Linear({n}, {k}); {own}.<weight|bias>.requires_grad_(False) :: {v} = {own}({x})
{own} = nn.Linear({n}, {width}) :: {v} = F.linear({own}({x}), self.embedding.weight) / 3
{own} = nn.Linear({n}, {k}) ::
    {v} = torch.einsum("...i,oi->...o", {x}, {own}.weight<|.tanh()|.flip(0)>)
{own} = nn.<LayerNorm|RMSNorm>({n}, eps=0.01) :: {v} = {own}({x})
{own} = nn.Conv1d({n}, {k}, 3, padding=1<|, stride=2>) :: {v} = {own}({sequence}.mT).mT
{own} = nn.GroupNorm(1, {n}, eps=0.01) :: {v} = {own}({sequence}.mT)
{own} = nn.Linear({n}, 36) ::
    q, k, v = {own}({sequence}).unflatten(-1, (3, <2|3|4>, -1)).permute(2, 0, 3, 1, 4);
    {v} = F.scaled_dot_product_attention(q, k, v<|, is_causal=True|, mask[:, None, None]>)
    .transpose(1, 2).flatten(2)
{own} = nn.Parameter(torch.randn({n})) :: {v} = {x} <+|*> {own}
{own} = nn.Parameter(torch.randn(<()|1|{k}, {k}>)) :: {v} = {own} * {c}
"""
VIEWS = """
{v} = {x}.transpose({a}, {b})<|.contiguous()>
{v} = {x}.movedim({a}, <0|-1>)
{v} = {x}.flatten(<0, 1|-2|1|0>)
{v} = {x}.<view|reshape>(<-1, {x}.shape[-1]|{x}.shape[0], -1>)
{v} = {x}.flatten().sin().view_as({x})
{v} = {x}.unflatten({d}, <(2, -1)|(-1, 2)|(3, -1)|(-1, 3)>)
{v} = {x}.unsqueeze({a})
{v} = {x}.unsqueeze(-1).expand(*{x}.shape, <2|3>)
{v} = {x}.expand_as({z})
{v} = {x}[{before}<1:|:-1|::2|1::3|:2|-1:|0|-1>]
{v} = {x}.narrow({d}, 0, ({x}.shape[{d}] + 1) // 2)
{v} = {x}.<chunk(2|split(2|tensor_split(2>, {d})[<0|-1>]
{v} = {x}.unbind({d})[<0|-1>]
{v} = {x}.diagonal(0, {d}, {e})
{v} = {x}.unfold({d}, 2, <1|2>)
{v} = {x}.detach()
"""
PLACES = """
{v} = place({x}, <Shard({a})|Shard({a})|Shard({a})|Replicate()|Partial()>)
"""
ARITHMETIC = """
{v} = {x} <+|-|*> {z}
{v} = {x} / (1 + {z}.square())
{v} = {x}.<sin|tanh|sigmoid|neg|clone>()
{v} = ({x} - {c}).<relu|abs>()
{v} = {x} <+|*> {c}
{v} = {x} <+|/> {x}.shape[{a}]
{v} = {x} * {x}.shape[{a}] ** -0.5
{v} = {x} + torch.arange({x}.shape[{a}]).view(-1, *[1] * {after}) / 4
{v} = torch.<cat|stack>([{x}, {twin}], {d})
{v} = torch.cat([{x}, {x}[{before}:1] * 2], {d})
{v} = {x}.<flip(|roll(1, |cumsum(|softmax(|log_softmax(|repeat_interleave(2, >{d})
{v} = F.pad({x}.movedim({d}, -1), (1, <0|2>), value={c})
{v} = {x}.sort(dim={d}, stable=True).values
{v} = {x}.gather({d}, {twin}.argmax({d}, keepdim=True))
{v} = {x}.index_select({d}, torch.arange({x}.shape[{d}] + 1) // 2)
{v} = {x}[{before}[0, -1, 0]]
{v} = {x}.movedim({d}, -1) @ {twin}.movedim({d}, -1).mT / 4
{v} = ({x} * 4).long().double() / 4 + {x}
"""
REDUCTIONS = """
{v} = {x}.<sum|mean|amax|logsumexp>({d}<|, keepdim=True>)
{v} = {x}.<sum|mean>(({d}, {e})<|, keepdim=True>)
{v} = {x} <-|*> {x}.<sum|mean|amin>({d}, keepdim=True)
{v} = {x}.var({d}, correction=0<|, keepdim=True>)
{v} = F.normalize({x} + {c}, dim={d})
{v} = {x}.max({d}).values
{v} = {mask}.<sum|any|all>({d}, keepdim=True) * {x}
"""
MASKS = """
{v} = {x}.masked_fill({mask}, {c})
{v} = torch.where({mask}, {x}, <{z}|{c}>)
{v} = {x} * {mask}
{v} = ({x} * {mask}).sum({d}) / {mask}.expand_as({x}).sum({d}).clamp(min=1)
{v} = {x}.masked_fill(~{mask}, -9).softmax({d})
{v} = {x}.movedim(({d}, {e}), (-2, -1)).<tril|triu>()
"""
WRITES = """
{x}.<add_|sub_|mul_|copy_>({z})
{x} <+=|*=> {c}
{x}.<tanh_()|neg_()|clamp_(-0.71, 0.83)>
{x}[{before}<0|-1|:1|1:|::2>] <=|+=|*=> {c}
{x}[{before}<0|-1|:1>] <=|+=> {twin}[{before}-1:].sin().<sum|mean>({d}<|, keepdim=True>)
{x}[{before}1:] = {twin}[{before}:-1].clone()
{x}.masked_fill_({mask}, {c})
{x}[{mask}] = {c}
{x}.<detach()|data>.mul_(0.5)
{v} = {x}.clone(); {v}.transpose({a}, {b}).add_({twin}.transpose({a}, {b}))
{v} = {x}.clone(); {v}.<view(-1)|flatten()|reshape(-1)>.mul_(2)
{v} = {x} * 2; {v}.<unsqueeze_({a})|transpose_({a}, {b})>
{v} = <torch.zeros_like({x})|torch.ones({x}.shape, dtype={x}.dtype)|{x}.new_zeros({x}.shape)>;
    {v}[{before}<::2|-1:>] += {x}[{before}:1]
{v} = torch.zeros_like({x}); {v}.index_add_({d}, torch.arange({x}.shape[{d}]) // 2, {x})
{v} = {x}.clone(); {v}.scatter_<(|add_(>{d}, {twin}.argmax({d}, keepdim=True), {twin})
"""
STATE = """
{own} = nn.Buffer(torch.randn({n})) ::
    {v} = {x} + {own}; {own}.lerp_({x}.detach().reshape(-1, {n}).<mean|amax>(0), 0.3)
{own} = nn.Buffer(torch.zeros(())) :: {v} = {x} - {own}; {own} = {x}.detach().mean()
{own} = nn.Buffer(torch.zeros((), dtype=torch.long)) ::
    {own} += <1|{x}.shape[{a}]>; {v} = {x} + {own}.sin()
{own} = nn.Buffer(torch.zeros(2, dtype=torch.long)) :: {own}[1] += {mask}.sum()
{own} = nn.Linear({n}, {k}) :: {own}.weight.data.clamp_(-0.3, 0.3); {v} = {own}({x})
"""
#: The gradient of one sample depends on the others, so micro-batches are refused.
ACROSS_SAMPLES = """
{v} = {x} <-|*> {y}.<mean|max|std>()
{v} = {x} / (1 + {x}.norm())
{v} = {x}.<view|reshape>({y}.shape)
{own} = nn.BatchNorm1d({n}, eps=0.01) :: {v} = {own}(<{sequence}.mT|{x}.reshape(-1, {n})>)
{own} = nn.Buffer(torch.zeros({n})) ::
    {own}.add_({x}.detach().reshape(-1, {n}).mean(0)); {v} = {x} - {own}
"""
#: These cannot be captured.
READING_DATA = """
{v} = {x}.sin() if {y}.mean() > {c} else {x}.cos()
{v} = {x} * {y}.mean().item()
{v} = {x} + {y}[{y} > {c}].sum().sin()
{v} = {x}.clone(); {v}[{x} > {c}] = {twin}[{x} > {c}].sin()
{v} = {x} + len(({y} > {c}).nonzero()) / 50
{v} = {x} + {x}[{before}: int(mask.sum()) % 3 + 1].mean({d}, keepdim=True)
{v} = {x} + ids.unique().double().mean() / 5
{v} = {x} * 2; {v}.register_hook(lambda g: g - g.mean()) if {v}.requires_grad else None
"""
LOSSES = """
{x}.sin().<mean()|sum() / 20>
{x}.cos().<mean|amax|logsumexp>({d}).mean()
F.<mse_loss|smooth_l1_loss>({x}, {twin}.sin()<|, reduction="sum">) / 20
F.binary_cross_entropy_with_logits({x}, {mask}.expand_as({x}).double())
({sequence}.sin().sum(-1) * (labels >= 0)).sum() / (labels >= 0).sum()
F.cross_entropy({sequence}.<flatten(0, 1), labels.flatten()|mT, labels>
    <|, label_smoothing=0.1|, reduction="sum">) / 4
F.cross_entropy({sequence}[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
"""
LOSSES_ACROSS_SAMPLES = """
{x}.flatten().logsumexp(0)
{x}.mean().sin() * {y}.sin().mean()
({x} * {mask}).sum() / {mask}.sum().clamp(min=1) / 5
F.cross_entropy({x}.flatten(1) @ {twin}.flatten(1).T / 9, torch.arange({x}.shape[0]))
"""
