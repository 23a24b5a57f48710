// GroupNorm, pass 2 of 3. Each workgroup merges the chunks of one row.

@group(0) @binding(0) var<uniform> p: Reduction;
@group(0) @binding(1) var<storage, read> partials: array<Moments>;
@group(0) @binding(2) var<storage, read_write> moments: array<Moments>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    let row = workgroup_index(id, grid);
    if row >= p.rows {
        return;
    }
    var own = Moments();
    for (var chunk = lane; chunk < p.chunks; chunk += WORKGROUP_SIZE) {
        own = merge(own, partials[row * p.chunks + chunk]);
    }
    let whole = merge_workgroup(lane, own);
    if lane == 0u {
        moments[row] = whole;
    }
}
