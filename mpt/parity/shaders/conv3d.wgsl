// conv3d with zero padding, stride and bias. One thread an output.

struct Parameters {
    in_size: vec3<u32>,
    in_channels: u32,
    out_size: vec3<u32>,
    out_channels: u32,
    kernel: vec3<u32>,
    outputs: u32,
    stride: vec3<u32>,
    padding: vec3<u32>,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<Real>;
@group(0) @binding(2) var<storage, read> weight: array<Real>;
@group(0) @binding(3) var<storage, read> bias: array<Real>;
@group(0) @binding(4) var<storage, read_write> y: array<Real>;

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
    let plane = index / volume(p.out_size);
    let item = plane / p.out_channels;
    let channel = plane % p.out_channels;
    let corner = position_of(index, p.out_size) * p.stride;

    var total = f32(bias[channel]);
    for (var tap = 0u; tap < volume(p.kernel); tap++) {
        let offset = position_of(tap, p.kernel);
        // A position before the start wraps round to a huge one, so one comparison covers both edges.
        let position = corner + offset - p.padding;
        if all(position < p.in_size) {
            for (var c = 0u; c < p.in_channels; c++) {
                let value = x[index_of(item * p.in_channels + c, position, p.in_size)];
                let factor = weight[index_of(channel * p.in_channels + c, offset, p.kernel)];
                total += f32(value) * f32(factor);
            }
        }
    }
    y[index] = Real(total);
}
