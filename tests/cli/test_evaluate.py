import json
import math
import shutil

import pytest
import torch

from gemmexp.cli import main
from gemmexp.measure.divergence import divergence
from gemmexp_kernels import convert

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

WORDS = ["<s>", "a", *"bcdefghijklmnopqrstuvwxyz"]
IDS = [1 + index * index % 26 for index in range(70)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer adds a BOS, and a text of 70 tokens."""
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(WORDS[each] for each in IDS))
    return folder


@pytest.fixture
def evaluate(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def evaluate(arguments, model=folder, plan=None):
        if plan is not None:
            (tmp_path / "plan.yaml").write_text(plan)
        given = ["evaluate", str(model), "--text", str(folder / "text.txt"), "--device", "cpu", *arguments.split()]
        return main(given), *capsys.readouterr()

    return evaluate


def test_divergence_of_known_distributions():
    p, q = torch.tensor([[0.75, 0.25, 0], [0.25, 0.75, 0]]), torch.tensor([[0.25, 0.5, 0.25], [0.25, 0.75, 0]])
    found = divergence([torch.tensor([[2, 0, 1]])], [p.log()], [q.log() + 3])
    assert found.kl == pytest.approx((0.75 * math.log(3) - 0.25 * math.log(2)) / 2, rel=1e-5)
    assert (found.top1, found.tokens) == (0.5, 2)
    assert (found.perplexity, found.base_perplexity) == pytest.approx((4 / 3**0.5, 4 / 3))


@torch.no_grad()
def test_perplexities_are_those_of_the_models_own_loss(evaluate, folder):
    status, out, _ = evaluate("--recipe s8s8,S4S4 --recipe fp8_delayed --context 31 --max-tokens 60 --format json")
    eight, four, delayed = json.loads(out)
    assert (status, eight["recipe"], four["recipe"], four["tokens"]) == (0, "s8s8", "s4s4", 60)
    assert 0 < eight["kl"] < delayed["kl"] < four["kl"] and four["top1"] < eight["top1"] <= 1
    model, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        torch.tensor([[0, *IDS[:30]], [0, *IDS[30:60]]]),
    )
    assert four["base_perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)
    assert four["perplexity"] == pytest.approx(convert(model, "s4s4")(ids, labels=ids).loss.exp().item(), rel=1e-3)


def test_a_plan_of_one_recipe_is_that_recipe(evaluate):
    plan = '"*.mlp.*": s8s4\n"*_proj": {x: {element: int8, block: row}, w: {element: int4, block: row}}\nqkv: bf16\n'
    _, out, err = evaluate("--recipe s8s4 --plan plan.yaml --format json", plan=plan)
    recipe, planned = json.loads(out)
    assert planned == recipe | {"recipe": "plan.yaml"} and "plan.yaml: no linear layer or experts module" in err


def test_the_table_and_a_plan_that_converts_nothing(evaluate):
    _, out, _ = evaluate("--plan plan.yaml", plan="{}")
    base, planned = (line.split() for line in out.strip().splitlines()[-2:])
    assert planned == ["plan.yaml", "0", "100.0%", base[-1]] and "70 tokens" in out
    assert "rounded to nearest" in " ".join(out.split())


@pytest.mark.parametrize(
    ("arguments", "plan", "message"),
    [
        ("", None, "--recipe NAME or --plan FILE"),
        ("--recipe fp8_blok", None, "did you mean 'fp8_block'"),
        ("--recipe bf16 --context 1", None, "2 or more"),
        ("--recipe bf16 --device tpu", None, "expected auto, cpu"),
        ("--recipe bf16 --text missing.txt", None, "cannot read missing.txt"),
        ("--recipe bf16 --text plan.yaml", "\n", "no token to predict"),
        ("--plan plan.yaml", "q_proj: [s8s8]", "plan.yaml: q_proj needs a recipe's name"),
        ("--plan plan.yaml", "q_proj: {x: {element: bf16}}", "plan.yaml: q_proj: w needs a value"),
        ("--plan plan.yaml", "qproj: s8s8", "no linear layer or experts module matches 'qproj'"),
        ("--plan plan.yaml", "*.q_proj: s8s8", "quote"),
    ],
)
def test_bad_arguments_name_their_cause(evaluate, arguments, plan, message):
    status, out, err = evaluate(arguments, plan=plan)
    assert (status, out) == (2, "") and message in err


def test_a_config_saved_on_windows_gives_the_same_figures(evaluate, folder, tmp_path):
    config = shutil.copytree(folder, tmp_path / "model") / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    status, out, _ = evaluate("--recipe s8s8 --format json", config.parent)
    assert (status, out) == (0, evaluate("--recipe s8s8 --format json")[1])


def test_bad_models_name_their_cause(evaluate, folder, tmp_path):
    def refusal():
        status, _, err = evaluate("--recipe s8s8", tmp_path / "model")
        assert status == 2
        return err

    assert "neither a model's folder" in refusal()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.save_pretrained(tmp_path / "model")
    assert "tokenizer" in refusal()
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "model")
    assert "such as lm_head.weight" in refusal()
    (tmp_path / "model/model.safetensors").write_bytes(b"cut short")
    assert "cannot read the weights" in refusal()
    convert(model, "s8s8").save_pretrained(tmp_path / "model")
    assert "already quantized, with gemmexp" in refusal()
    (tmp_path / "model/config.json").write_text('{"model_type": "unheard_of"}')
    assert "does not know the model_type" in refusal()
    (tmp_path / "model/config.json").unlink()
    assert "model/config.json: No such file" in refusal()
