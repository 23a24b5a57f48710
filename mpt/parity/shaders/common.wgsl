// Put before every shader, after `Real` (the type that tensors are stored in) and WORKGROUP_SIZE.

// One dimension of a dispatch may hold only 65,535 workgroups, so they come as a 2-D grid.
// The grid may overshoot: every shader checks its index.
fn workgroup_index(id: vec3<u32>, grid: vec3<u32>) -> u32 {
    return id.y * grid.x + id.x;
}

fn volume(size: vec3<u32>) -> u32 {
    return size.x * size.y * size.z;
}

// Positions and sizes are (depth, height, width). A plane is one channel of one sample.
fn position_of(index: u32, size: vec3<u32>) -> vec3<u32> {
    return vec3(index / (size.y * size.z), index / size.z, index) % size;
}

fn index_of(plane: u32, position: vec3<u32>, size: vec3<u32>) -> u32 {
    return ((plane * size.x + position.x) * size.y + position.y) * size.z + position.z;
}

// `squares` is the sum of squared deviations from `mean`. A plain sum of squares would lose the
// variance to cancellation when the mean is large.
struct Moments {
    count: f32,
    mean: f32,
    squares: f32,
}

struct Reduction {
    rows: u32,
    row_size: u32,
    chunks: u32,
    chunk_size: u32,
}

// The moments of the union of two sets (Chan, Golub and LeVeque). Either may be empty.
fn merge(a: Moments, b: Moments) -> Moments {
    let count = a.count + b.count;
    let share = b.count / max(count, 1.0);
    let delta = b.mean - a.mean;
    return Moments(count, a.mean + delta * share, a.squares + b.squares + delta * delta * a.count * share);
}

var<workgroup> lanes: array<Moments, WORKGROUP_SIZE>;

// Merges every thread's moments, as a tree. All threads of the workgroup must call it.
fn merge_workgroup(lane: u32, own: Moments) -> Moments {
    lanes[lane] = own;
    workgroupBarrier();
    for (var width = WORKGROUP_SIZE / 2u; width > 0u; width /= 2u) {
        if lane < width {
            lanes[lane] = merge(lanes[lane], lanes[lane + width]);
        }
        workgroupBarrier();
    }
    return lanes[0];
}
