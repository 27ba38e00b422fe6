// The part of OpenCL 1.2 that the runtime uses, and the choice of a device.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "base/shared_library.h"

namespace flambeau {

struct OpenClDriver {
  SharedLibrary library{{"libOpenCL.so.1"}, "a model for opencl needs an OpenCL driver"};

  decltype(clGetPlatformIDs)* get_platforms = library["clGetPlatformIDs"];
  decltype(clGetDeviceIDs)* get_devices = library["clGetDeviceIDs"];
  decltype(clGetDeviceInfo)* get_device_info = library["clGetDeviceInfo"];
  decltype(clCreateContext)* create_context = library["clCreateContext"];
  decltype(clCreateCommandQueue)* create_queue = library["clCreateCommandQueue"];
  decltype(clCreateBuffer)* create_buffer = library["clCreateBuffer"];
  decltype(clGetMemObjectInfo)* get_buffer_info = library["clGetMemObjectInfo"];
  decltype(clReleaseMemObject)* release_buffer = library["clReleaseMemObject"];
  decltype(clEnqueueWriteBuffer)* write_buffer = library["clEnqueueWriteBuffer"];
  decltype(clEnqueueReadBuffer)* read_buffer = library["clEnqueueReadBuffer"];
  decltype(clEnqueueCopyBuffer)* copy_buffer = library["clEnqueueCopyBuffer"];
  decltype(clCreateProgramWithSource)* create_program = library["clCreateProgramWithSource"];
  decltype(clBuildProgram)* build_program = library["clBuildProgram"];
  decltype(clGetProgramBuildInfo)* get_build_info = library["clGetProgramBuildInfo"];
  decltype(clReleaseProgram)* release_program = library["clReleaseProgram"];
  decltype(clCreateKernel)* create_kernel = library["clCreateKernel"];
  decltype(clReleaseKernel)* release_kernel = library["clReleaseKernel"];
  decltype(clSetKernelArg)* set_argument = library["clSetKernelArg"];
  decltype(clEnqueueNDRangeKernel)* enqueue = library["clEnqueueNDRangeKernel"];
  decltype(clFinish)* finish = library["clFinish"];
};

struct OpenClDevice {
  cl_device_id id;
  std::string name;
  bool is_gpu, has_float64, divides_exactly;
  uint64_t most_threads, most_argument_bytes, largest_buffer, memory_bytes;
};

/// The device that FLAMBEAU_OPENCL_DEVICE selects, by number or by part of its name. The default is
/// the first GPU, or else the first device. Throws an UnsupportedError if none suits.
OpenClDevice choose_opencl_device(const OpenClDriver& cl);

}  // namespace flambeau
