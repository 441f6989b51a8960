"""Encoders beside stock transformers."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_hf import accelerated, assert_same, distance, randomized

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 80}
MODERN = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
FAMILIES = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "modernbert": MODERN | {"local_attention": 6},
}


def encoder(family="bert", kind=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return randomized(kind.from_config(config, attn_implementation="sdpa")).requires_grad_(False)


def texts(*lengths, seed=0):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1, 96, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_tokens(model, stock, inputs):
    ours, theirs = model(**inputs), stock(**inputs)
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    assert_same(ours[0], theirs[0] * inputs["attention_mask"][..., None])
    if "pooler_output" in theirs:
        assert_same(ours.pooler_output, theirs.pooler_output)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_stock_states_and_computes_no_padding(family, layer_calls):
    stock = encoder(family)
    model = accelerated(stock)
    for lengths in [(12,), (9, 14, 1), (70, 3, 66)]:
        layer_calls.clear()
        for seed in range(4):
            assert_same_tokens(model, stock, texts(*lengths, seed=seed))
        assert len(layer_calls) == 2 * (2 if sum(lengths) < 128 else 4)  # Short ones are replayed.


def test_other_calls_and_changes_act_as_on_stock():
    stock, inputs = encoder(), texts(9, 5)
    model = accelerated(stock)
    ids, mask = inputs.values()
    assert_same_tokens(model, stock, inputs | {"token_type_ids": mask, "position_ids": ids % 7})
    assert_same_tokens(
        model, stock, {"attention_mask": mask, "inputs_embeds": torch.randn(2, 9, 64)}
    )
    for args, options in [
        ((ids,), {"return_dict": False}),
        ((ids, mask.flip(1)), {}),
        ((ids, mask, mask), {}),
    ]:
        ours, theirs = (each(*args, **options) for each in (model, stock))
        assert type(ours) is type(theirs)
        assert_same(ours[0], theirs[0])
    for change in (
        lambda each: each.encoder.layer[1].output.dense.bias.add_(torch.arange(64) / 9),
        lambda each: each.encoder.layer[0].intermediate.dense.weight.mul_(2),
        lambda each: each.encoder.layer.__delitem__(1),
    ):
        before = [model(**inputs) for _ in range(3)][-1][0]
        change(model), change(stock)
        assert distance(model(**inputs)[0], before) > 1e-2
        assert_same_tokens(model, stock, inputs)
    ours, theirs = (
        each(**inputs, output_hidden_states=True).hidden_states for each in (model, stock)
    )
    assert_same(torch.stack(ours), torch.stack(theirs))
    assert_same_tokens(model, stock, inputs)  # The hooks that remain are idle.
    for each in (model, stock):
        each.enable_input_require_grads()
    assert model(**inputs)[0].requires_grad
    assert_same(model(**inputs)[0], stock(**inputs)[0])


def test_keep_padding_gives_stock_states_for_padding_too():
    stock, inputs = encoder(), texts(9, 5)
    tw.hf.accelerate(model := copy.deepcopy(stock), keep_padding=True)
    assert_same(model(**inputs)[0], stock(**inputs)[0])


def test_question_answering_gives_stock_logits_for_padding_too():
    stock, inputs = encoder("bert", transformers.AutoModelForQuestionAnswering), texts(9, 5)
    assert_same(accelerated(stock)(**inputs).start_logits, stock(**inputs).start_logits)


def test_a_reranker_gives_stock_scores_and_saves_as_stock(tmp_path):
    stock, inputs = encoder("roberta", transformers.AutoModelForSequenceClassification), texts(9, 5)
    model = accelerated(stock)
    assert_same(model(**inputs).logits, stock(**inputs).logits)
    assert inspect.signature(model.roberta.forward) == inspect.signature(stock.roberta.forward)
    model.roberta.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["RobertaModel"]


def test_threads_share_a_model():
    stock, inputs = encoder(), [texts(12, seed=seed) for seed in range(60)]
    model = accelerated(stock)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda one: model(**one)[0], inputs))
    for one, result in zip(inputs, results, strict=True):
        assert_same(result, stock(**one)[0])


def test_sentence_transformers_works_unchanged(layer_calls):
    library = pytest.importorskip("sentence_transformers")
    try:
        stock = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    sentences = [
        "The kettle is on.",
        "Trains to the coast leave hourly, except on Sundays.",
        "Why?",
    ]
    expected = stock.encode(sentences, convert_to_tensor=True)
    assert_same(accelerated(stock).encode(sentences, convert_to_tensor=True), expected)
    assert len(layer_calls) == 6
    rounded = accelerated(stock, "int8").encode(sentences, convert_to_tensor=True)
    assert (rounded * expected).sum(1).min() > 0.995
