// One depthwise convolution on Arm NN, whose Python binding cannot set per-channel scales.
#include <armnn/ArmNN.hpp>
#include <cstdio>
using namespace armnn;

// dims: the shapes of input, weight and output.
// p: pad top, bottom, left, right; stride y, x; dilation y, x; input and output offset.
extern "C" int depthwise(unsigned* dims, int* p, float xs, float ys, float* ws, int scales,
                         void* x, void* w, void* bias, void* y) try {
    TensorInfo xi(4, dims, DataType::QAsymmS8, xs, p[8]);
    TensorInfo wi(4, dims + 4, DataType::QSymmS8, ws[0], 0);
    TensorInfo yi(4, dims + 8, DataType::QAsymmS8, ys, p[9]);
    TensorInfo bi(1, dims + 11, DataType::Signed32, xs * ws[0], 0);
    if (scales > 1) {
        std::vector<float> s(ws, ws + scales);
        wi = TensorInfo(4, dims + 4, DataType::QSymmS8, s, 0);
        for (float& v : s) v *= xs;
        bi = TensorInfo(1, dims + 11, DataType::Signed32, s, 0);
    }
    DepthwiseConvolution2dDescriptor d;
    d.m_PadTop = p[0]; d.m_PadBottom = p[1]; d.m_PadLeft = p[2]; d.m_PadRight = p[3];
    d.m_StrideY = p[4]; d.m_StrideX = p[5]; d.m_DilationY = p[6]; d.m_DilationX = p[7];
    d.m_BiasEnabled = true; d.m_DataLayout = DataLayout::NHWC;
    auto net = INetwork::Create();
    auto *in = net->AddInputLayer(0), *out = net->AddOutputLayer(0);
    auto* op = net->AddDepthwiseConvolution2dLayer(
        d, ConstTensor(wi, w), Optional<ConstTensor>(ConstTensor(bi, bias)));
    in->GetOutputSlot(0).Connect(op->GetInputSlot(0));
    in->GetOutputSlot(0).SetTensorInfo(xi);
    op->GetOutputSlot(0).Connect(out->GetInputSlot(0));
    op->GetOutputSlot(0).SetTensorInfo(yi);
    static IRuntime* runtime = IRuntime::CreateRaw(IRuntime::CreationOptions());
    NetworkId id;
    auto optimized = Optimize(*net, {Compute::CpuRef}, runtime->GetDeviceSpec());
    if (runtime->LoadNetwork(id, std::move(optimized)) != Status::Success) return 2;
    auto status = runtime->EnqueueWorkload(id, {{0, ConstTensor(xi, x)}}, {{0, Tensor(yi, y)}});
    return status != Status::Success;
} catch (const std::exception& e) { std::fprintf(stderr, "%s\n", e.what()); return 3; }
