// The nearest point of a triangle mesh and its winding number. `src/local/surface` explains the records, and
// rounds at the same steps.
#include "../common.cuh"

struct Vector {
    double x, y, z;

    __device__ Vector operator-(Vector other) const { return {x - other.x, y - other.y, z - other.z}; }
    __device__ Vector operator+(Vector other) const { return {x + other.x, y + other.y, z + other.z}; }
    __device__ Vector operator*(double factor) const { return {x * factor, y * factor, z * factor}; }
    __device__ double dot(Vector other) const { return x * other.x + y * other.y + z * other.z; }
    __device__ double square() const { return dot(*this); }
    __device__ Vector cross(Vector b) const { return {y * b.z - z * b.y, z * b.x - x * b.z, x * b.y - y * b.x}; }
};

__device__ inline double greater(double a, double b) { return b > a ? b : a; }

struct Found {
    double squared, face;
    Vector closest;
    double support[3], winding;
};

struct Triangle {
    Vector corners[3];
    double vertices[3], face, turn, shares[3];
    Vector duals[2];

    // Takes the place of what was found, if it is nearer.
    __device__ void approach(Vector p, Found& found) const {
        const Vector a = corners[0];
        const double u = (p - a).dot(duals[0]), v = (p - a).dot(duals[1]);
        const Vector foot = a + (corners[1] - a) * u + (corners[2] - a) * v;
        Vector closest = foot;
        bool is_set = u > 0 && v > 0 && u + v < 1;
        double least = is_set ? (p - closest).square() : INFINITY;
        int support[3] = {0, turn > 0 ? 1 : 2, turn > 0 ? 2 : 1};
#pragma unroll
        for (int side = 0; side < 3; ++side) {
            const int from = side / 2, to = side == 0 ? 1 : 2;
            const Vector way = corners[to] - corners[from];
            const double part = (p - corners[from]).dot(way) * shares[side];
            const Vector q = part >= 1 ? corners[to] : corners[from] + way * greater(0, part);
            if (is_set && !((p - q).square() < least)) continue;
            is_set = true, least = (p - q).square(), closest = q;
            support[0] = support[2] = part >= 1 ? to : from, support[1] = part > 0 ? to : from;
        }
        if (!(least < found.squared || (least == found.squared && face < found.face))) return;
        if (duals[0].square() > 0 && (foot - closest).square() <= 1e-24 * (p - a).square())
            support[0] = 0, support[1] = turn > 0 ? 1 : 2, support[2] = turn > 0 ? 2 : 1;
        found = {least, face, closest, {vertices[support[0]], vertices[support[1]], vertices[support[2]]}, found.winding};
    }

    __device__ double winding(Vector p) const {
        const Vector a = corners[0] - p, b = corners[1] - p, c = corners[2] - p;
        const double la = sqrt(a.square()), lb = sqrt(b.square()), lc = sqrt(c.square());
        const double volume = a.dot((b - a).cross(c - a)), y = fabs(volume);
        if (!(y > 0)) return 0;
        const double x = la * lb * lc + a.dot(b) * lc + b.dot(c) * la + c.dot(a) * lb;
        const double ratio = lesser(y, fabs(x)) / greater(y, fabs(x));
        const double fit[] = {-0.0161657367, 0.0429096138, -0.07528964, 0.1065626393, -0.1420889944, 0.1999355085, -0.3333314528, 1};
        double sum = 0.0028662257;
#pragma unroll
        for (const double term : fit) sum = sum * (ratio * ratio) + term;
        const double acute = y > fabs(x) ? M_PI_2 - sum * ratio : sum * ratio;
        const double angle = (x < 0 ? M_PI - acute : acute) * (turn / (2 * M_PI));
        return volume > 0 ? angle : -angle;
    }
};

struct Node {
    Vector low, high, center;
    double radius;
    Vector normal, moment[3];
    double size, first, count;

    __device__ double squared_distance(Vector p) const {
        const Vector below = low - p, above = p - high;
        const auto gap = [](double below, double above) { return greater(greater(0, below), above); };
        return Vector{gap(below.x, above.x), gap(below.y, above.y), gap(below.z, above.z)}.square();
    }

    __device__ bool is_far(Vector p, double radii) const { return (center - p).square() > (radii * radius) * (radii * radius); }

    __device__ double winding(Vector p) const {
        const double over = 1 / sqrt((center - p).square());
        const Vector way = (center - p) * over, pull = {moment[0].dot(way), moment[1].dot(way), moment[2].dot(way)};
        const double bend = moment[0].x + moment[1].y + moment[2].z - 3 * way.dot(pull);
        return (normal.dot(way) + bend * over) * (over * over);
    }
};

// A thread for each point, in an order that keeps a warp's together.
struct VisitSurface {
    const Node* nodes;
    const Triangle* triangles;
    const Vector* points;
    const u32* order;
    Found* all;
    i64 len;
    double radii;
    i64 finds_faces, is_fresh;

    __device__ static double exact(double term) { return term + (3 << 19) - (3 << 19); }

    __device__ void run() const {
        if (thread_index() >= len) return;
        const Vector p = points[order[thread_index()]];
        Found found = all[order[thread_index()]];
        if (is_fresh) found.winding = 0;
        if (is_fresh && finds_faces) found.squared = found.face = INFINITY;

        // The tree is balanced, and so less deep than this.
        u32 stack[64], depth = finds_faces;
        for (stack[0] = 0; depth > 0;) {
            const u32 at = stack[--depth];
            const Node& node = nodes[at];
            if (node.squared_distance(p) > found.squared) continue;
            for (i64 place = node.first; place < node.first + node.count; ++place) triangles[place].approach(p, found);
            if (node.size == 1) continue;
            u32 first = at + 1;
            if (const u32 right = first + u32(nodes[first].size); right < at + u32(node.size)) {
                const bool swaps = nodes[right].squared_distance(p) < nodes[first].squared_distance(p);
                stack[depth++] = swaps ? first : right;
                first = swaps ? right : first;
            }
            stack[depth++] = first;
        }

        for (u32 at = 0; at < nodes[0].size;) {
            const Node& node = nodes[at];
            if (node.is_far(p, radii)) {
                found.winding += exact(node.winding(p));
                at += u32(node.size);
                continue;
            }
            for (i64 place = node.first; place < node.first + node.count; ++place) found.winding += exact(triangles[place].winding(p));
            ++at;
        }
        all[order[thread_index()]] = found;
    }
};
KERNEL(visit_surface, VisitSurface)
