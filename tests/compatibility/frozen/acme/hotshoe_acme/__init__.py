"""An out-of-tree plugin that uses every hook. Its "device" is the host. docs/plugins.md walks through it."""

from hotshoe.plugin import Availability, ModelSpec, PlatformSpec, WeightFormatSpec, hookimpl


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    return [
        PlatformSpec(
            name="acme",
            api_version=1,
            platform="hotshoe_acme.platform:AcmePlatform",
            probe=lambda: Availability(True, "an example that computes on the host"),
            priority=-1,
            tested_on="simulation",
        )
    ]


@hookimpl
def hotshoe_models() -> list[ModelSpec]:
    return [ModelSpec(architecture="BioGptForCausalLM", model="hotshoe_acme.biogpt:BioGpt", tasks=("generate",))]


@hookimpl
def hotshoe_weight_formats() -> list[WeightFormatSpec]:
    return [WeightFormatSpec(method="acme-int8", format="hotshoe_acme.int8:AcmeInt8")]
