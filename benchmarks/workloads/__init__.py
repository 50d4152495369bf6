"""Every workload, with the figures that fetchsafe must reach in it and those it aims for."""

from benchmarks.workloads import checking, downloading, guarding, trees, updating

WORKLOADS = {
    workload.name: workload
    for workload in (
        *downloading.WORKLOADS,
        *checking.WORKLOADS,
        *trees.WORKLOADS,
        *guarding.WORKLOADS,
        *updating.WORKLOADS,
    )
}
