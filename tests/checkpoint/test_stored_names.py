"""The names that a manifest stores for an architecture. A change here breaks released stores."""

import dataclasses

import pytest

from flashstream import architecture
from flashstream.architecture.tree_format import deserialize_tree, serialize_tree

# Each field's value is the key that it is stored under.
PARTS = {
    "Architecture": architecture.Architecture(
        family="family",
        hidden_size="hidden",
        max_context="max_context",
        embedding="embedding",
        layers="layers",
        norm="norm",
        residual_scale="residual_scale",
        logit_scale="logit_scale",
        logit_cap="logit_cap",
        streams="streams",
        query_scaling="query_growth",
        mtp_layer="mtp_layer",
    ),
    "Attention": architecture.Attention(
        head_count="heads",
        kv_head_count="kv_heads",
        head_dim="head_size",
        scale="scale",
        rope="rope",
        window="window",
        gated="gated",
        values_from_keys="values_from_keys",
        kv_layer="kv_layer",
        indexer="indexer",
    ),
    "CompressedAttention": architecture.CompressedAttention(
        head_count="heads",
        head_dim="head_size",
        query_rank="query_rank",
        window="window",
        rope="rope",
        out_group_count="out_groups",
        out_rank="out_rank",
        pooling="pooling",
        indexer="indexer",
    ),
    "Convolution": architecture.Convolution(
        channel_count="channels", kernel_size="taps", dilation="dilation"
    ),
    "DeltaNet": architecture.DeltaNet(
        key_head_count="key_heads",
        value_head_count="value_heads",
        key_dim="key_size",
        value_dim="value_size",
        kernel_size="taps",
        cycled="cycled",
        gate_activation="gate",
    ),
    "DenseFfn": architecture.DenseFfn(
        neuron_count="neurons", activation="activation", gated="gated", activation_bound="bound"
    ),
    "Embedding": architecture.Embedding(
        vocab_size="vocabulary",
        tied="tied",
        scale="scale",
        projected_size="projected_size",
        learned_positions="learned_positions",
        position_offset="position_offset",
        per_layer_size="per_layer_size",
    ),
    "GatedStreams": architecture.GatedStreams(count="count", rank="rank"),
    "HyperStreams": architecture.HyperStreams(
        count="count", sinkhorn_iterations="rounds", epsilon="epsilon"
    ),
    "Indexer": architecture.Indexer(
        head_count="heads", key_pooling="keys", top_k="picks", weighted="weighted"
    ),
    "LatentAttention": architecture.LatentAttention(
        head_count="heads",
        query_rank="query_rank",
        latent_size="latent_size",
        nope_dim="plain_size",
        value_dim="value_size",
        scale="scale",
        rope="rope",
        indexer="indexer",
        reuses_selection="reuses_picks",
    ),
    "Layer": architecture.Layer(mixer="mixer", ffn="ffn", ngrams="ngrams"),
    "Mamba": architecture.Mamba(
        head_count="heads",
        head_dim="head_size",
        state_size="state_size",
        group_count="groups",
        kernel_size="taps",
    ),
    "Ngrams": architecture.NgramEmbedding(
        multipliers="multipliers",
        table_sizes="table_sizes",
        head_dim="head_size",
        boundary_token="boundary_token",
        convolution="convolution",
    ),
    "Norm": architecture.Norm(
        epsilon="epsilon",
        centred="centred",
        pre_norm="before_branch",
        final="final",
        output_epsilon="output_epsilon",
    ),
    "Pooling": architecture.Pooling(
        output_size="size", group_size="every", gated="gated", overlapped="overlapped"
    ),
    "QueryGrowth": architecture.QueryScaling(rate="rate", period="period"),
    "Rope": architecture.Rope(
        rotary_dim="dimensions", parameters="parameters", interleaved="paired", position_lag="lag"
    ),
    "RoutedFfn": architecture.RoutedFfn(expert="expert", router="router", shared="shared"),
    "Router": architecture.Router(
        expert_count="experts",
        top_k="experts_per_token",
        unnormalized="among_all",
        scoring="scoring",
        scale="scale",
        group_count="groups",
        top_k_groups="groups_per_token",
        hashed="hashed",
    ),
    "ShortConvolution": architecture.ShortConvolution(convolution="convolution"),
}


@pytest.mark.parametrize(("class_name", "part"), PARTS.items())
def test_part_is_stored_under_pinned_names(class_name, part):
    expected = {"class": class_name} | {key: key for key in dataclasses.astuple(part)}
    assert list(serialize_tree(part).items()) == list(expected.items())
    assert deserialize_tree(expected) == part


def test_every_dataclass_has_pinned_names():
    exported = filter(dataclasses.is_dataclass, vars(architecture).values())
    assert set(exported) == set(map(type, PARTS.values()))


@pytest.mark.parametrize("stored", [{"class": "Mixer"}, {"class": "Norm", "epsilon": 1, "x": 1}])
def test_unknown_class_or_field_is_rejected(stored):
    with pytest.raises(ValueError, match="unknown"):
        deserialize_tree(stored)
