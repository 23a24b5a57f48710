// GroupNorm, pass 1 of 3. A row is one group of one sample; each workgroup reduces one chunk of a row,
// so that even a single group is spread over the whole device.

@group(0) @binding(0) var<uniform> p: Reduction;
@group(0) @binding(1) var<storage, read> x: array<Real>;
@group(0) @binding(2) var<storage, read_write> partials: array<Moments>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    let chunk = workgroup_index(id, grid);
    if chunk >= p.rows * p.chunks {
        return;
    }
    let row_start = chunk / p.chunks * p.row_size;
    let start = chunk % p.chunks * p.chunk_size;
    let end = min(start + p.chunk_size, p.row_size);

    var own = Moments();
    for (var i = start + lane; i < end; i += WORKGROUP_SIZE) {
        own = merge(own, Moments(1.0, f32(x[row_start + i]), 0.0));
    }
    let whole = merge_workgroup(lane, own);
    if lane == 0u {
        partials[chunk] = whole;
    }
}
