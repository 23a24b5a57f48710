// Nearest upsampling by 2 on all three axes. One thread an output.

struct Parameters {
    in_size: vec3<u32>,
    outputs: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<Real>;
@group(0) @binding(2) var<storage, read_write> y: array<Real>;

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
    let out_size = p.in_size * 2u;
    y[index] = x[index_of(index / volume(out_size), position_of(index, out_size) / 2u, p.in_size)];
}
