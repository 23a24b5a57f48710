// GroupNorm, pass 3 of 3: normalise, scale and shift, fused with SiLU. One thread an output.

struct Parameters {
    outputs: u32,
    row_size: u32,
    plane_size: u32,
    channels: u32,
    eps: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<Real>;
@group(0) @binding(2) var<storage, read> moments: array<Moments>;
@group(0) @binding(3) var<storage, read> gamma: array<Real>;
@group(0) @binding(4) var<storage, read> beta: array<Real>;
@group(0) @binding(5) var<storage, read_write> y: array<Real>;

// The exponent is never positive, because WGSL leaves the result of an overflow undefined.
fn silu(value: f32) -> f32 {
    let decay = exp(-abs(value));
    return value * select(decay, 1.0, value >= 0.0) / (1.0 + decay);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    let index = workgroup_index(id, grid) * WORKGROUP_SIZE + lane;
    if index >= p.outputs {
        return;
    }
    let row = moments[index / p.row_size];
    let channel = index / p.plane_size % p.channels;
    let variance = row.squares / row.count;
    let normed = (f32(x[index]) - row.mean) * inverseSqrt(variance + p.eps);
    y[index] = Real(silu(normed * f32(gamma[channel]) + f32(beta[channel])));
}
