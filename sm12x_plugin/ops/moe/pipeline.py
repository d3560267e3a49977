"""The launches that compute a layer under a plan."""

import functools
from typing import Any, NamedTuple

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.kernels.quantize import quantize
from sm12x_plugin.kernels.quantize_nvfp4 import quantize_nvfp4
from sm12x_plugin.ops.moe.args import Batch, MoeWeights, is_swizzled
from sm12x_plugin.ops.moe.kernels import decode, prefill, routing
from sm12x_plugin.ops.moe.kernels.dense import Product, program_count
from sm12x_plugin.ops.moe.plan import Plan
from sm12x_plugin.ops.moe.scratch import Slab, cut_scratch, scratch_bytes, slabs, values_for
from sm12x_plugin.ops.moe.tiles import Tile
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.dtypes import as_kernel_argument, as_words
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain, next_power_of_2

Arguments = dict[str, Any]


class Fused(NamedTuple):
    """The parts of the MoE block that the experts' kernels take on. See `ops.moe_block`."""

    # For each token, whether it is padding.
    padding: torch.Tensor | None = None
    # The shared expert's down product, which runs beside gate/up. Its output joins the sum.
    shared: Product | None = None


class Pipeline:
    """Builds a call's launches. The first read x and the last writes `out`: they may alias."""

    def __init__(
        self,
        layer: MoeWeights,
        batch: Batch,
        out: torch.Tensor,
        memory: torch.Tensor | None = None,
        fused: Fused | None = None,
    ) -> None:
        self.layer, self.batch, self.out, self.fused = layer, batch, out, fused or Fused()
        self.tokens, top_k = batch.topk_ids.shape
        self.routes = self.tokens * top_k
        self.spec = layer.spec(top_k)
        sizes = self.spec, self.tokens, batch.x.dtype
        if memory is None:
            memory = out.new_empty(scratch_bytes(*sizes), dtype=torch.uint8)
        self.scratch = cut_scratch(memory, *sizes)
        self.routing = dict(
            ids=batch.topk_ids,
            expert_map=layer.expert_map,
            num_ids=layer.num_ids,
            num_experts=self.spec.experts,
        )

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        return chain(self.steps(plan), device)

    def steps(self, plan: Plan) -> list[Launch]:
        """Return the launches, which are still to be chained."""
        layer, scratch = self.layer, self.scratch
        # A token counts toward a tensor-wide scale even if all its experts are on other ranks,
        # so that every rank quantizes x alike.
        anywhere = {**self.routing, "expert_map": None, "num_experts": self.routing["num_ids"]}
        # Sorted routes come back to a token once for each of its experts, far apart.
        keep = plan.is_sorted
        x = self._quantize(
            self.batch.x,
            scratch.x_values,
            scratch.x_scales,
            plan.multiplies(layer.format, plan.gate_up),
            layer.a1_scale,
            anywhere,
            keep,
        )
        h = self._quantize(
            scratch.h,
            scratch.h_values,
            scratch.h_scales,
            plan.multiplies(self.spec.down_format, plan.down),
            layer.a2_scale,
            self.routing,
        )
        if plan.decode:
            steps = [*x, self._decode_gate_up(plan), *h, self._decode_down(plan)]
        else:
            steps = [*x, *[self._sort()] * plan.is_sorted, self._prefill_gate_up(plan), *h]
            as_multiplied = self.spec._replace(format=plan.multiplies(layer.format, plan.down))
            for slab in slabs(as_multiplied, self.tokens, plan.slab_mib):
                steps += [self._prefill_down(plan, slab), self._combine(slab)]
        return steps

    def _quantize(
        self,
        source: torch.Tensor,
        values: torch.Tensor,
        scales: torch.Tensor,
        format: WeightFormat,
        static: torch.Tensor | None,
        routes: Arguments,
        keep: bool = False,
    ) -> list[Launch]:
        if format.keeps_activations:
            return []
        if format.is_nvfp4:
            return [quantize_nvfp4(source, values, scales, self.scratch.global_scales)]
        values = values_for(format, values)
        store = functools.partial(quantize, source, values, scales, format, keep=keep)
        if static is not None or format.activations != "tensor":
            return [store(static=static)]
        rows, width = source.shape
        block_width = next_power_of_2(width)
        block_rows = min(32, max(1, 4096 // block_width))
        maxima = self.scratch.maxima[: ceil_div(rows, block_rows)]
        arguments = dict(
            routes,
            source=source,
            source_stride=source.stride(0),
            maxima=maxima,
            rows=rows,
            WIDTH=width,
            ROUTES_PER_ROW=self.routes // rows,
            BLOCK_ROWS=block_rows,
            BLOCK_WIDTH=block_width,
            BLOCK_ROUTES=next_power_of_2(self.routes // rows),
            num_warps=8 if block_width <= 8192 else 16,
        )
        return [
            Launch(routing.live_maxima_kernel, maxima.numel(), arguments),
            store(maxima=maxima),
        ]

    def _decode_gate_up(self, plan: Plan) -> Launch:
        programs = self.routes * ceil_div(2 * self.spec.inner, plan.gate_up.n)
        arguments = dict(
            self._gate_up(plan),
            **self.routing,
            tokens=self.tokens,
            DOWN_IS_EARLY=plan.down.early > 0,
        )
        programs += program_count(self.fused.shared, self.tokens)
        return Launch(decode.decode_gate_up_kernel, programs, arguments)

    def _decode_down(self, plan: Plan) -> Launch:
        arguments = dict(
            self._down(plan) | self.routing | self._output(),
            tokens=self.tokens,
            TOP_K=self.spec.top_k,
            SLOTS=next_power_of_2(self.spec.top_k),
            EARLY=plan.down.early,
        )
        programs = self.tokens * ceil_div(self.spec.hidden, plan.down.n)
        return Launch(decode.decode_down_kernel, programs, arguments)

    def _output(self) -> Arguments:
        return dict(
            out=self.out,
            out_stride=self.out.stride(0),
            output_scale=self.layer.output_scale,
            addend=self.fused.shared.out if self.fused.shared else None,
        )

    def _sort(self) -> Launch:
        arguments = dict(
            self.routing,
            order=self.scratch.order,
            bounds=self.scratch.bounds,
            routes=self.routes,
            BLOCK=2048,
            num_warps=8,
        )
        return Launch(routing.sort_kernel, self.spec.experts, arguments)

    def _prefill_gate_up(self, plan: Plan) -> Launch:
        tile = plan.gate_up
        programs = self._most_tiles(plan, tile) * ceil_div(2 * self.spec.inner, tile.n)
        arguments = dict(self._gate_up(plan), **self._tiling(plan, tile))
        programs += program_count(self.fused.shared, self.tokens)
        return Launch(prefill.prefill_gate_up_kernel, programs, arguments)

    def _prefill_down(self, plan: Plan, slab: Slab) -> Launch:
        tile = plan.down
        strips = ceil_div(min(slab.width, self.spec.hidden - slab.start), tile.n * tile.sweep)
        arguments = dict(
            self._down(plan),
            **self._tiling(plan, tile),
            out=self.scratch.route_outputs,
            slab_start=slab.start,
            slab_width=slab.width,
            strips=strips,
            FLATTENED=tile.sweep > 1,
        )
        return Launch(prefill.prefill_down_kernel, self._most_tiles(plan, tile) * strips, arguments)

    def _combine(self, slab: Slab) -> Launch:
        block = 1024
        arguments = dict(
            self.routing | self._output(),
            route_outputs=self.scratch.route_outputs,
            slab_start=slab.start,
            slab_width=slab.width,
            HIDDEN=self.spec.hidden,
            TOP_K=self.spec.top_k,
            BLOCK=block,
        )
        programs = self.tokens * ceil_div(slab.width, block)
        return Launch(routing.combine_kernel, programs, arguments)

    def _most_tiles(self, plan: Plan, tile: Tile) -> int:
        """Return the row tiles that the worst routing needs. The host never sees the real one."""
        busy_experts = min(self.spec.experts, self.routes) if plan.is_sorted else self.routes
        tiles = busy_experts + (self.routes - busy_experts) // tile.m
        return ceil_div(tiles, tile.band) * tile.band

    def _tiling(self, plan: Plan, tile: Tile) -> Arguments:
        is_in_fp4 = self.spec.format.is_nvfp4 and plan.block_scaled_mma
        by_order = dict(order=self.scratch.order, bounds=self.scratch.bounds)
        by_ids = dict(self.routing, routes=self.routes)
        return dict(
            dict.fromkeys(by_ids | by_order) | (by_order if plan.is_sorted else by_ids),
            a_global_scales=self.scratch.global_scales if is_in_fp4 else None,
            num_experts=self.spec.experts,
            BAND=tile.band,
            BLOCK_E=next_power_of_2(self.spec.experts),
            WEIGHTS_FIRST=tile.weights_first or plan.multiplies(self.spec.format, tile).is_in_bf16,
        )

    def _gate_up(self, plan: Plan) -> Arguments:
        name, limit, alpha, beta = self.layer.activation
        format = plan.multiplies(self.layer.format, plan.gate_up)
        layer, scratch = self.layer, self.scratch
        return dict(
            self._product(
                layer.w13, layer.w13_scale, layer.w13_global_scale, format, plan.gate_up, plan
            ),
            **self._activations(format, self.batch.x, scratch.x_values, scratch.x_scales),
            out=scratch.kept_h if format.keeps_activations else scratch.h,
            **self.fused._asdict(),
            UP_FIRST=layer.up_first,
            router_weights=self.batch.topk_weights if self.layer.weight_gate_up else None,
            limit=limit,
            alpha=alpha,
            beta=beta,
            ACTIVATION=name,
            TOP_K=self.spec.top_k,
        )

    def _down(self, plan: Plan) -> Arguments:
        format = plan.multiplies(self.spec.down_format, plan.down)
        layer, scratch = self.layer, self.scratch
        return dict(
            self._product(layer.w2, layer.w2_scale, layer.w2_global_scale, format, plan.down, plan),
            **self._activations(format, scratch.kept_h, scratch.h_values, scratch.h_scales),
            router_weights=None if layer.weight_gate_up else self.batch.topk_weights,
        )

    def _activations(
        self, format: WeightFormat, whole: torch.Tensor, values: torch.Tensor, scales: torch.Tensor
    ) -> Arguments:
        if format.keeps_activations:
            return dict(a=whole, a_scales=None)
        return dict(a=values_for(format, values), a_scales=scales)

    def _product(
        self,
        w: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor | None,
        format: WeightFormat,
        tile: Tile,
        plan: Plan,
    ) -> Arguments:
        rows_per_scale = 1 if scale.dim() > 1 else next_power_of_2(max(w.shape[1], tile.n))
        rows_per_scale, group = format.block or (rows_per_scale, None)
        scale, stride_e, stride_n, stride_k = as_read(scale, format)
        global_strides = (*(() if global_scale is None else global_scale.stride()), 0, 0)[:2]
        block_k = min(tile.k, (group or tile.k) * tile.groups)
        return dict(
            w=w,
            w_stride_e=w.stride(0),
            w_scales=scale,
            w_scale_stride_e=stride_e,
            w_scale_stride_k=stride_k,
            w_global_scales=global_scale,
            GLOBAL_STRIDES=global_strides,
            SWIZZLED=is_swizzled(scale),
            W_STRIDE_N=w.stride(1),
            W_SCALE_STRIDE_N=stride_n,
            HIDDEN=self.spec.hidden,
            INNER=self.spec.inner,
            SCALE_ROWS=rows_per_scale,
            FORMAT=format.kernel,
            GROUP=group,
            BLOCK_M=tile.m,
            BLOCK_N=tile.n,
            BLOCK_K=block_k,
            UNROLL=tile.k // block_k,
            SCALED_MMA=plan.block_scaled_mma,
            STAGES=tile.stages,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=plan.registers,
        )


def as_read(scale: torch.Tensor, format: WeightFormat) -> tuple[torch.Tensor, int, int, int]:
    """Return weight scales as the kernels take them, with strides by expert, row and column."""
    scale = as_words(scale) if format.microscaled else as_kernel_argument(scale)
    # A stride of zero repeats a tensor's or a channel's scale along the axes that it lacks.
    stride_e, stride_n, stride_k = (*scale.stride(), 0, 0)[:3]
    return scale, stride_e, stride_n, scale.stride(-1) if is_swizzled(scale) else stride_k
