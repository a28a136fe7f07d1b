# libhocket, the C++ interface: one shared library that holds the whole compiler, and its CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(STRINGS src/compile/version.hpp line REGEX "kVersion =")
string(REGEX MATCH "([0-9]+\\.[0-9]+)\\.[0-9]+" version "${line}")
set(abi_version ${CMAKE_MATCH_1})

file(GLOB sources CONFIGURE_DEPENDS src/api/*.cpp)
set(exports ${PROJECT_SOURCE_DIR}/src/api/exports.map)
add_library(hocket_api SHARED ${sources})
add_library(Hocket::hocket ALIAS hocket_api)
target_compile_features(hocket_api PUBLIC cxx_std_20)
target_include_directories(hocket_api PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(hocket_api PRIVATE hocket_export)
target_link_options(hocket_api PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
set_target_properties(
  hocket_api
  PROPERTIES OUTPUT_NAME hocket
             EXPORT_NAME hocket
             VERSION ${version}
             SOVERSION ${abi_version}
             CXX_VISIBILITY_PRESET default # the version script chooses
             LINK_DEPENDS ${exports}
             INSTALL_RPATH $ORIGIN) # so that NVRTC may lie beside it

# A wheel leaves the package out. `cmake --install --component cpp` installs it from any build.
set(component COMPONENT cpp)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Hocket)
write_basic_package_version_file(HocketConfigVersion.cmake VERSION ${version} COMPATIBILITY SameMajorVersion)
install(TARGETS hocket_api EXPORT Hocket LIBRARY ${component} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/hocket TYPE INCLUDE ${component})
install(EXPORT Hocket NAMESPACE Hocket:: FILE HocketConfig.cmake DESTINATION ${package} ${component})
install(FILES ${PROJECT_BINARY_DIR}/HocketConfigVersion.cmake DESTINATION ${package} ${component})
