channels:
  functional: [CD45RO, CD63, CD138, H3K27me3, H3K9ac, HLA_Class_1, HLA-DR, IDO, Ki67, Lag3, PD1, PD-L1, phospho-S6]
cell_types:
  cancer: [Tumor]
  immune: [T, B, NK, Mono_Mac, Neutrophil, Other_immune]
  structural: [Structural]
hierarchy:
  broad:
    Tumor: []
    T: [CD4_T, CD8_T, CD3_T, Treg]
    B: []
    NK: []
    Mono_Mac: [Macrophage, DC, DC_Mono, Mono_neutrophil]
    Neutrophil: []
    Other_immune: []
    Structural: [Endothelial, Mesenchyme]
features:
  ratios: [[CD8_T, CD4_T], [CD4_T, Treg], [CD8_T, Treg]]
